//! What a program does about signals. Only the command line calls this: a library leaves them to its host.

use std::ffi::c_int;

/// Makes a write past the limit on a file's size fail, and a mapped file that fails end the process with a message
/// and the exit code 1. Either would otherwise dump core.
pub fn report_file_faults() {
    extern "C" fn on_bus_error(_: c_int) {
        const MESSAGE: &str = "error: a mapped file was cut short, or its disk failed, while it was in use\n";
        // SAFETY: a handler may call both functions, and the length is that of the text.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(1);
        }
    }
    // SAFETY: the handler has the right type, and touches no state.
    unsafe {
        libc::signal(libc::SIGBUS, on_bus_error as extern "C" fn(c_int) as libc::sighandler_t);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid action, and with no new one the call only writes the old one to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ends the process as `signal` would have, which tells a shell to stop its script too.
pub fn die_by(signal: c_int) -> ! {
    // SAFETY: the calls take no pointers.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        // The first process of a container outlives a signal that has no handler.
        libc::_exit(128 + signal)
    }
}

/// The signals that ask the process to stop. Under `nohup`, a hang-up must stay ignored.
pub fn stopping() -> Vec<c_int> {
    let others = [libc::SIGHUP, libc::SIGQUIT].into_iter().filter(|&signal| !is_ignored(signal));
    [libc::SIGINT, libc::SIGTERM].into_iter().chain(others).collect()
}
