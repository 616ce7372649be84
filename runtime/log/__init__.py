"""What a log holds: events, their stored bytes, and the state that follows from them."""
