"""What the layouts share: matching images with masks, and reading class tables and split lists."""
