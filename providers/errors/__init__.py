"""Makes an error of a failed response, and says when to try again."""
