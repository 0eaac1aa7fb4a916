"""The hub: a server, a database and tokens, and the features that are served with them."""
