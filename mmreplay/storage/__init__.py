"""The store on disk: its files, header, reader and writer. It knows nothing of sampling."""
