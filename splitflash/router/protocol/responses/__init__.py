"""This package defines a request of OpenAI's Responses API, and translates it to a chat request."""
