"""Where the file tools read and write."""
