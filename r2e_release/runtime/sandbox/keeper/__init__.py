"""The helper processes that live in user namespaces, so that the calling process never has to.

    caller -> keeper (one per site) -> lender (one per image: its mount, shared with other keepers)
                                    -> supervisor (one per sandbox: root filesystem)
                                         -> Apptainer, the sandbox's init, workers

All are single-threaded forks of the keeper. Each ends when the sockets to its owners close.
"""
