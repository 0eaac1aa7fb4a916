from gpufleet.operator.stack.offline import DEFAULT_NAMESPACE, offline_views, render_views


def render_offline(stack, nodes, namespace=DEFAULT_NAMESPACE, openshift=None):
    """Returns one stack's objects."""
    return list(render_views(*offline_views(stack, nodes, namespace, openshift)).objects.values())
