//! Stream capture. A graph is the work of one stream, which can be queued again any number of times.

use std::sync::Arc;

use super::queues::Kind;
use super::{Context, Handle};
use crate::{Fault, FaultKind, Status};

pub type Node = Arc<dyn Fn(Context<'_>) -> Result<(), Fault> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<(Kind, Node)>,
    /// What was allocated in the capture. It lives as long as the graph.
    allocations: Vec<u64>,
    is_invalidated: bool,
}

impl Context<'_> {
    pub fn begin_capture(&self, stream: Handle) -> Result<(), Status> {
        self.with_resources(|owned| {
            let stream = owned.streams.get_mut(&stream).ok_or(Status::StreamCaptureUnsupported)?;
            stream.capture.replace(Graph::default()).map_or(Ok(()), |_| Err(Status::InvalidValue))
        })
    }

    pub fn is_capturing(&self, stream: Handle) -> bool {
        self.in_capture(stream, |_| ()).is_some()
    }

    fn in_capture<R>(&self, stream: Handle, change: impl FnOnce(&mut Graph) -> R) -> Option<R> {
        self.with_resources(|owned| owned.streams.get_mut(&stream)?.capture.as_mut().map(change))
    }

    /// Adds work to the stream's graph. Returns whether it has one.
    pub(super) fn capture(&self, stream: Handle, kind: Kind, node: &Node) -> bool {
        self.in_capture(stream, |graph| graph.nodes.push((kind, Arc::clone(node)))).is_some()
    }

    /// The same for a free.
    pub(super) fn capture_free(&self, stream: Handle, address: u64) -> bool {
        self.in_capture(stream, |graph| graph.allocations.push(address)).is_some()
    }

    /// Ends the captures of this stream, or of any, in failure. As in the driver's global mode, that is what a wait or a plain
    /// allocation does.
    pub fn forbid_in_capture(&self, stream: Option<Handle>, call: &str) -> Result<(), Status> {
        let count = self.with_resources(|owned| {
            let streams = owned.streams.iter_mut().filter(|own| stream.is_none_or(|stream| stream == *own.0));
            let graphs = streams.filter_map(|(_, stream)| stream.capture.as_mut());
            graphs.fold(0, |count, graph| {
                graph.is_invalidated = true;
                count + 1
            })
        });
        let fault = || FaultKind::Unsupported.because(format!("{call} during a stream capture"));
        if count == 0 { Ok(()) } else { Err(self.refuse(Status::StreamCaptureUnsupported, fault())) }
    }

    pub fn end_capture(&self, stream: Handle) -> Result<Handle, Status> {
        let handle = self.state().new_handle();
        self.with_resources(|owned| {
            let graph = owned.streams.get_mut(&stream).and_then(|stream| stream.capture.take());
            let graph =
                graph.filter(|graph| !graph.is_invalidated).ok_or(Status::StreamCaptureInvalidated)?;
            owned.graphs.insert(handle, graph);
            Ok(handle)
        })
    }

    pub fn launch_graph(&self, graph: Handle, stream: Handle) -> Result<(), Status> {
        let graph =
            self.with_resources(|owned| owned.graphs.get(&graph).cloned()).ok_or(Status::InvalidHandle)?;
        graph
            .nodes
            .into_iter()
            .try_for_each(|(kind, node)| self.submit(stream, kind, move |context| node(context)).map(drop))
    }

    pub fn destroy_graph(&self, graph: Handle) -> Result<(), Status> {
        let graph = self.with_resources(|owned| owned.graphs.remove(&graph)).ok_or(Status::InvalidHandle)?;
        graph.allocations.into_iter().try_for_each(|address| self.free(address))
    }
}
