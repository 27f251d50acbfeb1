"""Lists the ports on which a test's own processes listen."""

import psutil


def process_tree(pid):
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


def ports_of(*processes):
    """Each TCP port that listens and each UDP port that is bound, as (host, port)."""
    waiting = psutil.CONN_LISTEN, psutil.CONN_NONE
    sockets = [each for process in processes for each in process.net_connections("inet")]
    return {tuple(each.laddr) for each in sockets if each.status in waiting and not each.raddr}
