"""From a request to its outcomes: admission, queueing, and gathering the answers."""
