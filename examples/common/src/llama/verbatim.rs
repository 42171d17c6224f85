//! Keeps a message's text from being read as the tokens that give a chat its structure.
//!
//! Where a message spells such a token, a private-use character stands in for the first of its characters. The
//! characters come back once the tokenizer has picked out the template's own tokens, and before it splits the rest
//! into words. So a message is split just as it would be if those tokens did not exist.

use std::collections::BTreeSet;

use anyhow::{Context, Error, Result};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token, Tokenizer};

pub struct Verbatim<'a> {
    tokenizer: &'a Tokenizer,
    /// Private-use characters that the chat does not have.
    spare: Box<dyn Iterator<Item = char> + 'a>,
    /// Each character that has been hidden, and what stands in for it.
    stand_ins: Vec<(char, char)>,
}

impl<'a> Verbatim<'a> {
    /// `chat` is the whole text, with nothing hidden.
    pub fn new(tokenizer: &'a Tokenizer, chat: String) -> Self {
        let spare = ('\u{f0000}'..=char::MAX).filter(move |it| !chat.contains(*it));
        Self { tokenizer, spare: Box::new(spare), stand_ins: Vec::new() }
    }

    /// The message, with each of the `reserved` tokens in it hidden. So is the start of one at its end, which the next
    /// message might complete.
    pub fn hide(&mut self, message: &str, reserved: &BTreeSet<String>) -> Result<String> {
        let normalized = self.starts_once_normalized(message, reserved)?;
        let hide = |(at, letter): (usize, char)| {
            let rest = message[at..].trim_end();
            let is_spelled = reserved.iter().any(|it| rest.starts_with(it) || it.starts_with(rest));
            let is_hidden = !letter.is_whitespace() && (is_spelled || normalized.contains(&at));
            if is_hidden { self.stand_in(letter) } else { Ok(letter) }
        };
        message.char_indices().map(hide).collect()
    }

    /// Takes the text that a template has made of the hidden messages.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        let mut added = self.tokenizer.get_added_vocabulary().clone();
        // A template's tokens are tokens even for a model that splits them in other texts.
        added.set_encode_special_tokens(false);
        let mut pieces = added.extract_and_normalize(self.tokenizer.get_normalizer(), text);
        let restore = |letter| self.stand_ins.iter().find(|it| it.1 == letter).map_or(letter, |it| it.0);
        let encode = || {
            pieces.normalize(|piece| {
                piece.map(restore);
                Ok(())
            })?;
            self.tokenizer.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|word| self.spell(word.get()))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        encode().map_err(Error::from_boxed)
    }

    /// A vocabulary's own merges may lead to a special token, which is then taken a character at a time.
    fn spell(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            if !(self.tokenizer.get_added_vocabulary().is_special_token(&token.value) && word.contains(&token.value)) {
                tokens.push(token);
                continue;
            }
            for letter in token.value.chars() {
                tokens.extend(model.tokenize(&letter.to_string())?);
            }
        }
        Ok(tokens)
    }

    /// A tokenizer may match a token after it has normalized the text, and so in other spellings than the token's own.
    fn starts_once_normalized(&self, message: &str, reserved: &BTreeSet<String>) -> Result<BTreeSet<usize>> {
        let encoding = self.tokenizer.encode(message, false).map_err(Error::from_boxed)?;
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let is_reserved = |id| added.get(id).is_some_and(|it| it.normalized && reserved.contains(&it.content));
        let matches = encoding.get_ids().iter().zip(encoding.get_offsets()).filter(|it| is_reserved(it.0));
        Ok(matches
            .filter_map(|(_, (start, _))| Some(message.len() - message.get(*start..)?.trim_start().len()))
            .collect())
    }

    fn stand_in(&mut self, letter: char) -> Result<char> {
        if let Some((_, stand_in)) = self.stand_ins.iter().find(|it| it.0 == letter) {
            return Ok(*stand_in);
        }
        let stand_in = self.unused()?;
        self.stand_ins.push((letter, stand_in));
        Ok(stand_in)
    }

    /// A character that is neither in the chat nor stands in for one.
    pub fn unused(&mut self) -> Result<char> {
        self.spare.next().context("the chat has every private-use character")
    }
}
