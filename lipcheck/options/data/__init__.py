"""What `--data` takes: arrays, a table, or a folder of images."""
