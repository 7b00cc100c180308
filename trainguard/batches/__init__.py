"""Watches how each batch is built and delivered to the trainer, and repairs labels that alias the inputs."""
