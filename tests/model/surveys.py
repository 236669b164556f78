"""Finds a model's regions without compiling or searching."""

from types import SimpleNamespace

from kforge.pytorch import graphs, reading, survey


def surveying(monkeypatch):
    """A back end, and the list that it puts regions in. Their tasks are then read in this process."""
    regions = []

    def in_this_process(command, *_):
        reading.write_task(command[-1])
        return SimpleNamespace(limit=None, status=0)

    def backend(module, inputs):
        regions.extend(survey.regions_in(graphs.tidied(module)))
        return lambda *_: [inputs[0]] * len(module.graph.output_node().args[0])

    monkeypatch.setattr(reading, "run_bounded", in_this_process)
    return backend, regions
