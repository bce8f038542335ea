"""From Transform's records to augmented batches."""
