"""The helper processes that live in user namespaces, so that the calling process never has to.

    caller -> keeper (one per site) -> lender (one per image: its mount, shared with other keepers)
                                    -> Apptainer (one container) -> nursery
                                         -> supervisor (one per sandbox: root filesystem) -> init, workers

All are single-threaded forks of the keeper. Each ends when the sockets to its owners close.
"""
