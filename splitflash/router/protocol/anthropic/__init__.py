"""This package defines a request of Anthropic's Messages API, and translates it to a chat's."""
