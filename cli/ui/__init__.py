"""All that a person sees and types in a terminal. Nothing here knows of commands or their options."""
