"""From a folder, archive, URL, bucket or catalog name to files on this machine."""
