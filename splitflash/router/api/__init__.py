"""This package has the HTTP routes, and builds the replies of OpenAI's API.

`app` receives a request, `request_handler` sees it through, and `replies` shapes what is sent back.
"""
