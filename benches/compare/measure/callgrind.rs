//! Tells valgrind's callgrind what to count. Outside valgrind, a request changes nothing.

const START_INSTRUMENTATION: usize = 0x4354_0004;
const STOP_INSTRUMENTATION: usize = 0x4354_0005;
const DUMP_STATS: usize = 0x4354_0000;

/// Has callgrind write a profile of all threads while `work` runs.
pub fn counting<T>(work: impl FnOnce() -> T) -> T {
    request(START_INSTRUMENTATION);
    let result = work();
    request(DUMP_STATS);
    request(STOP_INSTRUMENTATION);
    result
}

/// The instructions are those of `valgrind.h`.
#[cfg(target_arch = "x86_64")]
fn request(code: usize) {
    let arguments = [code, 0, 0, 0, 0, 0];
    // SAFETY: the rotations add up to two whole turns, and a register is exchanged with itself. Valgrind reads the six
    // arguments, and answers in `rdx`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") arguments.as_ptr(),
            inout("rdx") 0usize => _,
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn request(_: usize) {}
