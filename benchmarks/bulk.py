"""Time two bulk jobs beside what people use today: ``python -m benchmarks.bulk``.

- ``tokenise``: Parquet files of text become files of GPT-2 tokens, beside ``datasets.map``.
- ``download``: images from a loopback server become tar shards, beside a plain aiohttp script.

It needs ``tokenizers`` 1.x, which transformers does not allow yet. ``make bench`` installs that in
a folder of its own, and puts the folder on ``PYTHONPATH``.

Each trial is a new process. Its clock starts after the imports and after loading the tokenizer,
and stops once the files are whole. The count and the sum of what it wrote must match the others'.
"""

import argparse
import asyncio
import functools
import io
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import corpus

DATA = Path(__file__).parent / "data"
BATCH, CONCURRENCY, SHARD_IMAGES, IMAGE_BYTES = 256, 64, 512, 30_000


# Tokenising. Each function prepares a contender, and returns the job and what reads its output.


def text_files(documents):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    folder = DATA / f"bulk-{documents}"
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        texts = corpus.documents()
        for number in range(corpus.FILES):
            rows = pa.table({"text": list(itertools.islice(texts, documents // corpus.FILES))})
            pq.write_table(rows, folder / f"{number}.parquet", 1024)
        Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))
    return folder


def encoder(source):
    """Return the function that every contender calls on a list of texts."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{source}/tokenizer.json").compile()

    def encode(texts):
        return [
            np.from_dlpack(one.ids_dlpack).astype(np.int32) for one in tokenizer.encode_batch(texts)
        ]

    return encode


def tokenise_with_aioloader(source, out, format, stream=False):
    import pyarrow.parquet as pq

    import aioloader as al

    encode, write = encoder(source), al.write

    def tokenize(samples):
        return [{"input_ids": ids} for ids in encode([sample["text"] for sample in samples])]

    def job():
        data = al.read_parquet(f"{source}/*.parquet", stream=stream).map_many(tokenize)
        write(data, out, format=format, batch_size=BATCH)

    if format == "tokens":
        return job, lambda: (np.fromfile(path, np.int32) for path in Path(out).glob("*.bin"))
    return job, lambda: tokens_in(pq.read_table(out))


def tokens_in(table):
    return (chunk.flatten().to_numpy() for chunk in table["input_ids"].chunks)


def tokenise_with_datasets(source, out, processes, is_loaded=False):
    os.environ["HF_HUB_OFFLINE"] = "1"  # Otherwise it reports each load, and waits for the reply.
    import datasets

    datasets.disable_progress_bars()
    encode, results = encoder(source), []
    # Loading copies the text to Arrow files, which a second job over the same text would reuse.
    load = functools.partial(datasets.Dataset.from_parquet, f"{source}/*.parquet", cache_dir=out)
    loaded = load() if is_loaded else None

    def tokenize(batch):
        return {"input_ids": encode(batch["text"])}

    def job():
        options = {"batched": True, "remove_columns": ["text"], "new_fingerprint": "tokens"}
        results.append((loaded or load()).map(tokenize, num_proc=processes, **options))

    return job, lambda: tokens_in(results[0].data)


# Downloading.


def serve(latency):
    """Answer each path with its own bytes, and print the port."""
    from aiohttp import web

    content = np.random.default_rng(0).bytes(IMAGE_BYTES)

    async def image(request):
        await asyncio.sleep(latency)
        return web.Response(body=request.path.encode() + content)

    async def run():
        runner = web.ServerRunner(web.Server(image, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(run())


def urls_of(source):
    port, count = map(int, source.split(","))
    return [f"http://127.0.0.1:{port}/{number}.jpg" for number in range(count)]


def images_in(out):
    for path in sorted(Path(out).glob("*.tar")):
        with tarfile.open(path) as shard:
            yield from (np.frombuffer(shard.extractfile(one).read(), np.uint8) for one in shard)


def download_with_aioloader(source, out):
    import aiohttp

    import aioloader as al

    urls, awrite = urls_of(source), al.awrite

    async def job():
        async with aiohttp.ClientSession(raise_for_status=True) as session:

            async def download(url):
                async with session.get(url) as reply:
                    return {"jpg": await reply.read()}

            await awrite(al.dataset(urls).map(download, concurrency=CONCURRENCY), out, format="tar")

    return lambda: asyncio.run(job()), lambda: images_in(out)


def download_with_aiohttp(source, out):
    """Tasks share the URLs, and append to a shard as replies arrive: no order, and no resume."""
    import aiohttp

    urls, shards = enumerate(urls_of(source)), []
    arrivals = itertools.count()

    async def work(session):
        for number, url in urls:
            async with session.get(url) as reply:
                content = await reply.read()
            if next(arrivals) % SHARD_IMAGES == 0:
                shards.append(tarfile.open(f"{out}/{len(shards):06}.tar", "w"))  # noqa: SIM115
            member = tarfile.TarInfo(f"{number:09}.jpg")
            member.size = len(content)
            shards[-1].addfile(member, io.BytesIO(content))

    async def job():
        os.mkdir(out)
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await asyncio.gather(*(work(session) for _ in range(CONCURRENCY)))
        for shard in shards:
            shard.close()

    return lambda: asyncio.run(job()), lambda: images_in(out)


CORES = len(os.sched_getaffinity(0))
UNITS = {"tokenise": "tokens", "download": "bytes"}
CONTENDERS = {
    "tokenise": {
        "aioloader, tokens": lambda *given: tokenise_with_aioloader(*given, "tokens"),
        "aioloader, stream=True": lambda *given: tokenise_with_aioloader(*given, "tokens", True),
        "aioloader, parquet": lambda *given: tokenise_with_aioloader(*given, "parquet"),
        "datasets.map": lambda *given: tokenise_with_datasets(*given, None),
        "datasets.map, num_proc": lambda *given: tokenise_with_datasets(*given, CORES),
        "datasets.map, loaded before": lambda *given: tokenise_with_datasets(*given, None, True),
    },
    "download": {"aioloader": download_with_aioloader, "aiohttp": download_with_aiohttp},
}


def cpu_seconds():
    whom = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return sum(sum(resource.getrusage(one)[:2]) for one in whom)


def trial(workload, name, source):
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        job, results = CONTENDERS[workload][name](source, f"{folder}/out")
        began, cpu = time.perf_counter(), cpu_seconds()
        job()
        seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu
        sums = [(len(values), int(values.sum(dtype=np.int64))) for values in results()]
    print(json.dumps({"seconds": seconds, "cpu": cpu, "output": np.sum(sums, 0).tolist()}))


def start(*arguments, **options):
    command = [sys.executable, "-m", "benchmarks.bulk", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def race(workload, source, rounds):
    trials = {name: [] for name in CONTENDERS[workload]}
    for _, name in itertools.product(range(rounds), trials):
        with start("--trial", workload, name, source) as process:
            trials[name].append(json.loads(process.stdout.read()))
    outputs = {tuple(one["output"]) for some in trials.values() for one in some}
    if len(outputs) > 1:
        raise SystemExit(f"The contenders of {workload} wrote different values: {outputs}")
    size = f"{outputs.pop()[0] / 1e6:,.0f} million {UNITS[workload]}"
    seconds = {name: statistics.median(one["seconds"] for one in trials[name]) for name in trials}
    peers = [name for name in trials if "aioloader" not in name and "loaded before" not in name]
    best_peer = min(seconds[name] for name in peers)  # These start from the same files as we do.
    print(f"\n| {workload}, {size} | Seconds | CPU seconds | Against the best peer |")
    print("|---|---|---|---|")
    for name, some in trials.items():
        cpu = statistics.median(one["cpu"] for one in some)
        print(f"| {name} | {seconds[name]:.2f} | {cpu:.2f} | {best_peer / seconds[name]:.2f}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--documents", type=int, default=32_000)
    parser.add_argument("--images", type=int, default=8_000)
    parser.add_argument("--latency", type=float, default=0.02, help="the server's, in seconds")
    parser.add_argument("--trial", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial:
        return trial(*options.trial)
    if options.serve:
        return serve(options.latency)
    DATA.mkdir(exist_ok=True)
    if options.only != "download":
        race("tokenise", text_files(options.documents), options.rounds)
    if options.only != "tokenise":
        with start("--serve", "--latency", options.latency, stdin=subprocess.PIPE) as server:
            race("download", f"{int(server.stdout.readline())},{options.images}", options.rounds)
    return None


if __name__ == "__main__":
    main()
