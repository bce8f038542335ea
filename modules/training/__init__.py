"""From Transform's records to a trained, exported model."""
