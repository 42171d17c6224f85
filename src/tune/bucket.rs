use crate::signature::Signature;
use crate::tile::Space;

/// The largest problem that shares a plan with `signature`. Planning sees only this one, so a
/// choice does not depend on which problem came first, and a plan that fits it fits them all.
pub fn bucket(signature: &Signature) -> Signature {
    let Space { batch, m, n, k } = signature.space;
    let space = Space { batch: round_up(batch), m: round_up(m), n: round_up(n), k: round_up(k) };
    Signature { space, ..*signature }
}

/// To two significant bits: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
fn round_up(extent: usize) -> usize {
    let extent = extent.max(1);
    extent.next_multiple_of(1 << extent.ilog2().saturating_sub(1))
}
