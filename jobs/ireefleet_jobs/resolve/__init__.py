"""From what a user wrote to the job that the store keeps."""
