"""One site of torchft's Streaming DiLoCo, in its namespace: `torchft_peer.py JOB SITE`.

It prints each step's loss and seconds. The namespace has no address but the test's own. Each of
five fragments has five steps to cross, the most that torchft allows. It quantizes only on GPUs.
"""

import json
import os
import socket
import sys
import time
import tomllib
from datetime import timedelta
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

import namespaces

LIGHTHOUSE = f"{namespaces.ADDRESSES['home']}:7410"
PATIENCE = timedelta(minutes=2)


def main():
    job, site = Path(sys.argv[1]), sys.argv[2]
    train, address = tomllib.loads(job.read_text())["train"], namespaces.ADDRESSES[site]
    os.environ["GLOO_SOCKET_IFNAME"] = namespaces.INTERFACE
    socket.gethostname = lambda: address
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(job.with_name("model"), use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    inner = torch.optim.AdamW(
        model.parameters(), train["learning_rate"], weight_decay=0, fused=True
    )
    warmup = torch.optim.lr_scheduler.LambdaLR(inner, lambda it: min(1, it / train["warmup_steps"]))
    ends = torch.nn.ModuleList([model.model.embed_tokens, model.model.norm, model.lm_head])
    fragments = [ends, *model.model.layers]
    outer = [torch.optim.SGD(it.parameters(), 0.7, momentum=0.5, nesterov=True) for it in fragments]

    lighthouse = LighthouseServer(LIGHTHOUSE, min_replicas=2) if site == "home" else None
    store = TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(timeout=PATIENCE),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        use_async_quorum=False,
        timeout=PATIENCE,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=site,
        hostname=address,
        init_sync=False,
    )
    manager.start_quorum()  # Both sites are there before the clock starts.
    ids = load_file(job.with_name(f"{site}.safetensors"))["input_ids"]
    steps, delay = [], train["sync_every"] // len(fragments) - 1
    with DiLoCo(
        *(manager, fragments, inner, outer, train["sync_every"]),
        pin_memory=False,
        use_bucketization=True,
        fragment_sync_delay=delay,
        fragment_update_alpha=0.5,
    ):
        for rows in ids.split(train["batch_size"] // 2)[: train["steps"]]:
            start = time.perf_counter()
            loss = model(rows, labels=rows).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            inner.step()
            inner.zero_grad()
            warmup.step()
            steps.append({"loss": loss.item(), "seconds": time.perf_counter() - start})
    print(json.dumps(steps), flush=True)
    manager.shutdown(wait=False)
    if lighthouse:
        lighthouse.shutdown()


if __name__ == "__main__":
    main()
