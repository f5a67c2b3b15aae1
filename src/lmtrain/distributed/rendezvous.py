"""Connect to torchrun's store, in a namespace that no earlier attempt has used."""

import time
import uuid

from torch import distributed as dist

from lmtrain.distributed.processes import RankInfo

_POLL_INTERVAL_SECONDS = 0.02


def connect_torchrun_store(rank_info: RankInfo) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", rank_info.rank, rank_info.world_size))
    return dist.PrefixStore(negotiate_prefix(store, rank_info), store)


def negotiate_prefix(store: dist.Store, rank_info: RankInfo) -> str:
    """Return a new key prefix, which is the same on every rank.

    After a restart, `store` still has the addresses of the dead workers. TORCHELASTIC_RESTART_COUNT
    cannot be the prefix: it differs between nodes, since each counts only its own failures.
    """
    unique_id = uuid.uuid4().hex
    if rank_info.rank != 0:
        store.set(f"lmtrain/request/{rank_info.rank}", unique_id)
        prefix = store.get(f"lmtrain/reply/{unique_id}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    timeout = store.timeout  # type: ignore[attr-defined]
    deadline = time.monotonic() + timeout.total_seconds()
    # A request may be a dead worker's, so reply until every rank has acknowledged.
    while store.add(f"{unique_id}/joined", 0) < rank_info.world_size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"not every worker joined within {timeout}")
        for rank in range(1, rank_info.world_size):
            store.set(f"lmtrain/reply/{store.get(f'lmtrain/request/{rank}').decode()}", unique_id)
        time.sleep(_POLL_INTERVAL_SECONDS)
    return unique_id
