"""Has MindSpore do a list of jobs. It runs as a script, since MindSpore aborts on bad files."""

import pickle
import sys
from pathlib import Path

import mindspore.dataset as ds
from mindspore.mindrecord import FileReader, FileWriter, set_enc_key


def write(path, schema, samples, shards, page_size=1 << 15):
    writer = FileWriter(path, shards)
    writer.set_header_size(1 << 16)
    writer.set_page_size(page_size)
    writer.add_schema(schema)
    writer.write_raw_data(samples)
    writer.commit()


def append(path, samples):
    writer = FileWriter.open_for_append(path)
    writer.write_raw_data(samples)
    writer.commit()


def dataset(path, columns=None):
    data = ds.MindDataset(path, columns, shuffle=False, num_parallel_workers=1)
    return list(data.create_dict_iterator(num_epochs=1, output_numpy=True))


def records(path):
    reader = FileReader(path, num_consumer=1)
    rows = list(reader.get_next())
    reader.close()
    return rows


def main(file):
    jobs = {job.__name__: job for job in (write, append, dataset, records, set_enc_key)}
    results = {}
    for label, (job, *arguments) in pickle.loads(file.read_bytes()).items():
        print(label, flush=True)
        results[label] = jobs[job](*arguments)
    file.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
