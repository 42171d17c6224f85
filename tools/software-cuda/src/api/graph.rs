//! The capture and launch of graphs.

use super::{Out, give};
use crate::driver::{Handle, lock};
use crate::status::{Error, Status};

const CAPTURE_MODE_GLOBAL: u32 = 0;

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    lock().begin_capture(stream, mode == CAPTURE_MODE_GLOBAL)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<'_, Handle>) -> Status {
    let captured = lock().end_capture(stream);
    give(graph, captured.unwrap_or(Handle::NULL))?;
    captured.map(drop)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: Option<&mut usize>) -> Status {
    let (mut all, count) = (lock().nodes(graph)?, count.ok_or(Error::INVALID_VALUE)?);
    if !nodes.is_null() {
        all.truncate(*count);
        // SAFETY: the caller's array has room for `count` nodes.
        unsafe { nodes.copy_from_nonoverlapping(all.as_ptr(), all.len()) };
    }
    *count = all.len();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphNodeGetType(node: Handle, kind: Out<'_, u32>) -> Status {
    give(kind, lock().node_type(node)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    lock().destroy_graph(graph)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<'_, Handle>, graph: Handle, _flags: u64) -> Status {
    give(executable, lock().instantiate(graph)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    lock().upload(executable, stream).map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    lock().launch_graph(executable, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    lock().destroy_executable(executable)
}
