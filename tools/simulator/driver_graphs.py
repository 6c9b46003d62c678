"""The stand-in driver's graphs. They have kernel nodes only."""

import ctypes
from dataclasses import dataclass, field

from tools.simulator.driver_launches import Kernel, Launch, describe
from tools.simulator.driver_library import UINT, WORD, WORD_OUT, Functions, require

api = Functions()


class NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", WORD),
        ("shape", UINT * 6),
        ("shared_bytes", UINT),
        ("pointers", WORD_OUT),
        ("extra", WORD),
        ("library_kernel", WORD),
        ("context", WORD),
    )


@dataclass
class GraphNode:
    context: object
    launch: Launch
    depth: int  # The length of the longest path to it.


@dataclass
class Graph:
    context: object
    nodes: dict = field(default_factory=dict)  # By handle.


@dataclass
class ExecutableGraph:
    context: object
    launches: dict  # By the handle of the node that each came from, in the order that they run.


def read(driver, pointer):
    require(pointer, "the node's parameters are null")
    node = pointer[0]
    require(not node.library_kernel and not node.context, "the stand-in takes `func` only")
    return describe(driver, node.function, node.shape, node.shared_bytes, node.pointers, node.extra)


def check_loaded(driver, launches):
    for launch in launches:
        driver.find(launch.function, Kernel)


@api(WORD_OUT, UINT)
def cuGraphCreate(driver, handle, flags):
    require(flags == 0, "the flags must be 0")
    handle[0] = driver.register(Graph(driver.context))


@api(WORD)
def cuGraphDestroy(driver, handle):
    for stale in (handle, *driver.find(handle, Graph).nodes):
        del driver.objects[stale]


@api(WORD_OUT, WORD, WORD_OUT, WORD, ctypes.POINTER(NodeParameters))
def cuGraphAddKernelNode(driver, handle, graph, dependencies, count, parameters):
    nodes = driver.find(graph, Graph).nodes
    require(dependencies or not count, "the dependencies are null")
    before = {dependencies[i] for i in range(count)}
    require(len(before) == count, "a dependency is repeated")
    require(before <= nodes.keys(), "a dependency is no node of this graph")
    depth = max((nodes[other].depth + 1 for other in before), default=0)
    node = GraphNode(driver.context, read(driver, parameters), depth)
    handle[0] = driver.register(node)
    nodes[handle[0]] = node


@api(WORD_OUT, WORD, WORD)
def cuGraphInstantiateWithFlags(driver, handle, graph, flags):
    require(flags == 0, "the stand-in takes no flags")
    nodes = driver.find(graph, Graph).nodes
    # Nodes of one depth run last first, so that a missing dependency shows.
    order = sorted(reversed(nodes), key=lambda node: nodes[node].depth)
    launches = {node: nodes[node].launch for node in order}
    check_loaded(driver, launches.values())
    handle[0] = driver.register(ExecutableGraph(driver.context, launches))


@api(WORD)
def cuGraphExecDestroy(driver, handle):
    driver.find(handle, ExecutableGraph)
    del driver.objects[handle]


@api(WORD, WORD, ctypes.POINTER(NodeParameters))
def cuGraphExecKernelNodeSetParams(driver, handle, node, parameters):
    launches = driver.find(handle, ExecutableGraph).launches
    driver.find(node, GraphNode)
    require(node in launches, "the node was not in the graph when that was instantiated")
    launches[node] = read(driver, parameters)


@api(WORD, WORD)
def cuGraphLaunch(driver, handle, stream):
    launches = driver.find(handle, ExecutableGraph).launches.values()
    driver.line(stream)
    check_loaded(driver, launches)
    for launch in launches:
        launch.submit(driver, stream)
