//! The offsets of sequences that lie end to end.

use std::ops::Range;

/// A piece counts at most this many positions for each real one, or this many in all.
const MOST_PADDING: usize = 8;
const FEW_POSITIONS: usize = 1 << 14;

/// What is wrong with the offsets of sequences in this many tokens, if anything is.
pub fn check_offsets(offsets: &[usize], tokens: usize) -> Result<(), String> {
    if let Some(pair) = offsets.windows(2).find(|pair| pair[0] > pair[1]) {
        return Err(format!("the offsets fall from {} to {}", pair[0], pair[1]));
    }
    match offsets.first().zip(offsets.last()) {
        Some((0, last)) if *last == tokens => Ok(()),
        Some((first, last)) => {
            Err(format!("the offsets go from {first} to {last}, and not from 0 to the {tokens} tokens"))
        }
        None => Err("there are no offsets".into()),
    }
}

/// Kernels count positions as if the sequences were padded, so very unequal ones run in pieces. This gives each one's tokens,
/// and its offsets within those. A piece has a token, unless it is the only one.
pub fn pieces(offsets: &[usize]) -> Vec<(Range<usize>, Vec<usize>)> {
    let (mut pieces, mut longest) = (vec![(0..0, vec![0])], 0);
    for pair in offsets.windows(2) {
        let (length, (tokens, own)) = (pair[1] - pair[0], pieces.last_mut().expect("there is a piece"));
        longest = longest.max(length);
        if length.min(tokens.len()) == 0
            || own.len().saturating_mul(longest) <= FEW_POSITIONS.max(MOST_PADDING * (tokens.len() + length))
        {
            tokens.end = pair[1];
            own.push(tokens.len());
        } else {
            pieces.push((pair[0]..pair[1], vec![0, length]));
            longest = length;
        }
    }
    pieces
}
