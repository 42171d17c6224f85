//! How shared memory is laid out in banks.

/// Shared memory serves this many bytes at once, one word from each bank.
pub const BANK_ROW_BYTES: usize = 128;
/// TMA and `wgmma` swizzle by address, in a pattern that repeats after eight such rows.
pub const SWIZZLE_PERIOD_BYTES: usize = 8 * BANK_ROW_BYTES;
