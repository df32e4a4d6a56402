"""`index` for the formats that do not define it yet."""

from dtrain.distributed.per_node import once_on_each_node


def named(r):
    from dtrain.data.sources import generated, named

    if named.is_name_among(r.text, generated.GENERATED):
        return generated.open_generated(r.text)
    return named.open_named(r.text) if named.is_name_among(r.text, named.NAMED) else {}


def parquet(r):
    from dtrain.data.index import parquet
    from dtrain.data.store.transfer import is_hub_folder

    if parquet.names_parquet(r.text) or is_hub_folder(r.text):
        return parquet.open_parquet(r.text, r.config, r.world, r.labelled, r.split)
    return {}


def shards(r):
    from dtrain.data.index import shards

    return shards.open_shards(r.text, r.config, r.world, r.labelled) if shards.names_shards(r.text) else {}


def manifest(r):
    from dtrain.data.index import manifest

    if not r.path.is_file():
        return {}
    by_split = r.labelled or r.split is not None
    return once_on_each_node(
        lambda: manifest.open_manifest(r.path, r.config, r.labelled, by_split), r.world, r.config.cache_dir
    )
