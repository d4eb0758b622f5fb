"""The helper processes that live in user namespaces, so that the calling process never has to.

    caller -> keeper (one per site: image mounts) -> supervisor (one per sandbox: root filesystem)
                                                       -> Apptainer, the sandbox's init, workers

All are single-threaded forks of the keeper. Each ends when the socket to its owner closes.
"""
