"""This package has the HTTP routes, and builds the replies of OpenAI's APIs and Anthropic's.

`app` receives a request, `request_handler` sees it through, and `endpoints` picks the translation
that its API needs on the way in and on the way out.
"""
