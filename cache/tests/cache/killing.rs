//! Kills a writer at each of its system calls in turn.

use crate::*;

/// Runs `work` in a child, which is killed on the way into or out of a call. Says whether it ended before that.
fn survives(stops: usize, work: impl FnOnce()) -> bool {
    // SAFETY: the child only uses the heap and files, which the C library keeps usable, and never returns.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize);
            libc::raise(libc::SIGSTOP);
            libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into());
        }
        for _ in 0..stops {
            libc::waitpid(child, &mut status, libc::WUNTRACED);
            if libc::WIFEXITED(status) {
                assert_eq!(libc::WEXITSTATUS(status), 0);
                return true;
            }
            if libc::ptrace(libc::PTRACE_SYSCALL, child, 0usize, 0usize) != 0 {
                eprintln!("skipped: this system does not let a process trace its child");
                libc::kill(child, libc::SIGCONT);
            }
        }
        libc::waitpid(child, &mut status, libc::WUNTRACED);
        if libc::WIFSTOPPED(status) {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, &mut status, 0);
        }
        false
    }
}

#[test]
fn a_killed_writer_leaves_the_old_entry_or_the_new_one() {
    for has_old in [false, true] {
        let survived = (1..1000).find(|&stops| {
            let (dir, cache) = fresh();
            if has_old {
                put(&cache, "a", ORIGIN);
            }
            let survived = survives(stops, || put(&cache, "a", PINNED));
            let later = Cache::open(Some(dir.path()));
            assert_eq!(later.verify().unwrap().damaged, Vec::<PathBuf>::new());
            assert!(has(&later, "a") || !(has_old || survived), "after {stops} stops");
            put(&later, "a", ORIGIN);
            assert!(has(&later, "a"));
            survived
        });
        println!("it was killed at {} places", survived.expect("the writer ends") - 1);
    }
}
