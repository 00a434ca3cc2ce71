"""Object stores: a directory, S3, and the protocol that both meet."""
