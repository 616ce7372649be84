"""One function for each command. `foldline.cli.arguments` names them, and `opening` holds what they share."""
