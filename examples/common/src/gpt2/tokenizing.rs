//! A long text's tokens, a piece at a time, since a tokenizer holds over 100 bytes for each byte that it is given.

use anyhow::{Error, Result};
use tokenizers::{Encoding, Tokenizer};

const PIECE_BYTES: usize = 32 << 10;
/// A piece may end inside a word or a special token, so its last bytes go to the next piece too.
const OVERLAP_BYTES: usize = 512;
const CUTS_TRIED: usize = 16;

/// The tokens that the whole text would give.
pub fn encode(tokenizer: &Tokenizer, mut text: &str) -> Result<Vec<u32>> {
    let (mut tokens, mut length) = (Vec::new(), PIECE_BYTES);
    loop {
        let piece = &text[..text.floor_char_boundary(length)];
        let encoding = tokenizer.encode(piece, false).map_err(Error::from_boxed)?;
        if piece.len() == text.len() {
            tokens.extend(encoding.get_ids());
            return Ok(tokens);
        }
        match cut(tokenizer, piece, &encoding) {
            Some((count, bytes)) => {
                tokens.extend(&encoding.get_ids()[..count]);
                (text, length) = (&text[bytes..], PIECE_BYTES);
            }
            None => length *= 2,
        }
    }
}

/// The tokens and bytes before a late word, from which a fresh start gives the same tokens. Not every word will do:
/// a tokenizer may put a space before what it is given.
fn cut(tokenizer: &Tokenizer, piece: &str, encoding: &Encoding) -> Option<(usize, usize)> {
    let (tokens, words, offsets) = (encoding.get_ids(), encoding.get_word_ids(), encoding.get_offsets());
    let firsts = (1..tokens.len()).rev().filter(|&nth| words[nth] != words[nth - 1]);
    let cuts = firsts.map(|nth| (nth, offsets[nth - 1].1));
    cuts.filter(|(_, bytes)| (1..piece.len() - OVERLAP_BYTES).contains(bytes)).take(CUTS_TRIED).find(|&(nth, bytes)| {
        let rest = piece.get(bytes..).and_then(|rest| tokenizer.encode_fast(rest, false).ok());
        rest.is_some_and(|rest| rest.get_ids() == &tokens[nth..])
    })
}
