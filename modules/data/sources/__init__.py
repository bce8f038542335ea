"""From a folder, archive, URL or catalog name to files on this machine."""
