"""The adapters that run the classes of `sharedpq.plugin` as sources and destinations."""
