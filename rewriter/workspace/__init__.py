"""The project on disk: its root, its settings, our backups and the manifest."""
