"""One module for each kind of work. Each opens with its method."""
