"""The routes, and the bodies that they take and return."""
