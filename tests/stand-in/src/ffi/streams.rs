//! Entry points for streams and events.

use super::{Out, current, current_handle, driver, owner};
use crate::{Context, Handle, Status};

const NON_BLOCKING: u32 = 1;

fn stream_owner(stream: Handle) -> Result<Context<'static>, Status> {
    driver()?.enter_stream(stream, current_handle())
}

fn milliseconds(start: Handle, end: Handle) -> Result<f32, Status> {
    Ok(owner(start)?.elapsed(start, end)?.as_secs_f32() * 1e3)
}

entry_points! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        stream.set_with(|| Ok(current()?.create_stream(flags & NON_BLOCKING == 0)))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        owner(stream)?.destroy_stream(stream)
    }

    fn cuStreamSynchronize(stream: Handle) {
        stream_owner(stream)?.synchronize_stream(stream)
    }

    fn cuStreamQuery(stream: Handle) {
        stream_owner(stream)?.synchronize_stream(stream)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        stream_owner(stream)?.wait_for_event(stream, event)
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        status.set(stream_owner(stream)?.is_capturing(stream).into())
    }

    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) {
        stream_owner(stream)?.begin_capture(stream)
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        graph.set_with(|| stream_owner(stream)?.end_capture(stream))
    }

    // A graph is its own executable form.
    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        executable.set(graph)
    }

    fn cuGraphLaunch(graph: Handle, stream: Handle) {
        stream_owner(stream)?.launch_graph(graph, stream)
    }

    fn cuGraphDestroy(graph: Handle) {
        current()?.destroy_graph(graph)
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        event.set_with(|| Ok(current()?.create_event()))
    }

    fn cuEventDestroy_v2(event: Handle) {
        owner(event)?.destroy_event(event)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        stream_owner(stream)?.record_event(event, stream)
    }

    fn cuEventSynchronize(event: Handle) {
        owner(event)?.synchronize_event(event)
    }

    fn cuEventQuery(event: Handle) {
        owner(event)?.synchronize_event(event)
    }

    fn cuEventElapsedTime(time: Out<f32>, start: Handle, end: Handle) {
        time.set(milliseconds(start, end)?)
    }

    fn cuEventElapsedTime_v2(time: Out<f32>, start: Handle, end: Handle) {
        time.set(milliseconds(start, end)?)
    }
}
