from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("travis", cache_dir=None)
    # The root package only re-exports the SDK's names, lazily.
    modules = graph.modules - {"travis"}
    imports = {
        module: graph.find_modules_directly_imported_by(module) & modules for module in modules
    }
    assert "travis.workers.operations.land" in imports["travis.workers.api"]  # a lazy import
    assert set(TopologicalSorter(imports).static_order()) == modules
