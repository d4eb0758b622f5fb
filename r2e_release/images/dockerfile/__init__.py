"""What a task says about its image, read into concrete steps. Nothing here touches a disk or a network."""
