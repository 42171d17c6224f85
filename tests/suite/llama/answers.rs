//! A file of chats, and which of their tokens the loss counts.

use std::fs;

use anyhow::Result;
use burn_tile_examples::finetune::{chats, examples};
use burn_tile_examples::llama::chat::Chat;
use serde_json::{Value, json};

use super::folder::{Folder, assert_refused};

/// Each example's tokens, with those that count in capitals.
fn spelled(folder: &Folder, file: impl AsRef<[u8]>, context: usize, skips_long: bool) -> Result<Vec<String>> {
    let (path, model) = (folder.path().join("chats.jsonl"), folder.find()?);
    fs::write(&path, file)?;
    let spell = |it: examples::Example| {
        let texts = it.tokens.iter().map(|token| model.tokenizer.id_to_token(*token).unwrap());
        texts.zip(it.are_counted).map(|(text, counts)| if counts { text.to_uppercase() } else { text }).collect()
    };
    Ok(examples::encode(&Chat::new(&model)?, &chats::read(&path)?, &path, context, skips_long)?
        .into_iter()
        .map(spell)
        .collect())
}

fn turns(contents: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(contents).map(|(role, content)| json!({"role": role, "content": content})).collect()
}

/// It writes `u` before a question, `m` before the `answer`, and the `prompt` for an answer that is to come.
fn template(answer: &str, prompt: &str) -> String {
    format!(
        "{{% for it in messages %}}{{% if it.role == 'user' %}}u{{{{ it.content }}}}{{% else %}}m{answer}{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )
}

#[test]
fn the_loss_counts_each_answer_and_the_token_that_ends_it() {
    let parts =
        json!([{"role": "user", "content": [{"type": "text", "text": "c"}]}, {"role": "Assistant", "content": "d"}]);
    for (line, expected) in [
        (json!({"messages": turns(&["c", " de ", "f", "g", "h"]), "id": 7}), "<s>c</s><s>DE</S><s>f</s><s>G</S>"),
        (json!({"prompt": "c", "completion": "c"}), "<s>c</s><s>C</S>"),
        (
            json!({"prompt": turns(&["c", "d", "e"]), "completion": [turns(&["", "f"])[1]]}),
            "<s>c</s><s>d</s><s>e</s><s>F</S>",
        ),
        (json!({"messages": parts}), "<s>c</s><s>D</S>"),
        // The tokenizer has no letter for the signs, which shows that the text was not taken for the token.
        (json!({"prompt": "c</s>", "completion": "d"}), "<s>cs</s><s>D</S>"),
    ] {
        assert_eq!(spelled(&Folder::new(), line.to_string(), 20, false).unwrap(), [expected]);
    }
}

#[test]
fn a_template_may_mark_the_answers_or_write_the_last_otherwise() {
    for (answer, expected) in [
        ("x{% generation %}y{{ it.content }}{% endgeneration %}</s>", "ucmxYD</s>uemxYF"),
        ("{% if loop.last %}t{% endif %}{{ it.content }}</s>z", "ucmD</S>zuemTF</S>"),
    ] {
        let (folder, line) = (
            Folder::new().with_text("chat_template.jinja", &template(answer, "m")),
            json!({"messages": turns(&["c", "d", "e", "f"])}),
        );
        assert_eq!(spelled(&folder, line.to_string(), 20, false).unwrap(), [expected]);
    }
}

#[test]
fn the_last_answer_follows_the_prompt_that_a_chat_sends() {
    let as_mistral = "{% for it in messages[1:] %}{% if it.role == 'user' %}u{% if loop.last %}{{ messages[0].content }}{% endif %}\
        {{ it.content }}v{% else %}w{{ it.content.split('x')[-1] }}</s>{% endif %}{% endfor %}";
    let folder = Folder::new().with_text("chat_template.jinja", as_mistral);
    let line = |last: &str| json!({"system": "y", "messages": turns(&["c", "gxd", "e", last])}).to_string();
    assert_eq!(spelled(&folder, line("f"), 20, false).unwrap(), ["ucvwD</S>uyevWF</S>"]);
    assert_refused(spelled(&folder, line("gggxf"), 20, false), "leaves out a part of its last answer");
}

#[test]
fn so_it_does_if_that_prompt_opens_the_reasoning() {
    let spell = |answer: &str, prompt: &str, last: &str| {
        let line = json!({"messages": turns(&["c", "d", "e", last])}).to_string();
        spelled(&Folder::new().with_text("chat_template.jinja", &template(answer, prompt)), line, 20, false)
    };
    let marked = "{% generation %}{{ it.content.split('x')[-1] }}</s>{% endgeneration %}";
    for answer in ["{{ it.content }}</s>", marked] {
        assert_eq!(spell(answer, "mth", "tf").unwrap(), ["ucmD</S>uemthTF</S>"]);
        assert_refused(spell(answer, "n", "f"), "after another text than its prompt");
    }
    assert_refused(spell(marked, "m", "gggxf"), "leaves out a part of its last answer");
}

#[test]
fn a_file_as_any_editor_saves_it_gives_the_same_chats() {
    let (folder, line) = (Folder::new(), json!({"prompt": "c", "completion": "d"}));
    let windows = format!("\u{feff}{line}\r\n\r\n {line} \r\n");
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [windows.into_bytes(), wide, format!("{line}\r\u{feff}{line}").into_bytes()] {
        assert_eq!(spelled(&folder, file, 20, false).unwrap(), ["<s>c</s><s>D</S>"; 2]);
    }
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    let (folder, good) = (Folder::new(), json!({"prompt": "c", "completion": "d"}));
    let long = json!({"prompt": "c", "completion": "d".repeat(30)}).to_string();
    let weighted = json!({"messages": [{"role": "assistant", "content": "d", "weight": 0}]});
    for (line, cause) in [
        (r#"{"prompt": "c", "completion": "d"#.into(), "EOF while parsing a string at column"),
        (r#"{"prompt": "c", "prompt": "e", "completion": "d"}"#.into(), "duplicate field `prompt`"),
        (format!("[{good}]"), "it is no whole JSON object"),
        (json!({"text": "c"}).to_string(), "a line has either `messages`, or `prompt` and `completion`"),
        (json!({"messages": turns(&["c"])}).to_string(), "it has no answer"),
        (json!({"prompt": "c", "completion": " "}).to_string(), "its completion: an answer is empty"),
        (json!({"prompt": "c", "completion": 4}).to_string(), "its completion: the assistant's content is 4"),
        (json!({"messages": [{"role": "gpt", "content": "d"}]}).to_string(), r#"the role "gpt" is none of"#),
        (
            json!({"messages": [{"role": "assistant", "content": "d", "reasoning": "e"}]}).to_string(),
            "a message has its reasoning apart",
        ),
        (json!({"prompt": "c", "messages": [turns(&["", "d"])[1]]}).to_string(), "a line has either"),
        (json!({"prompt": "c", "completion": "d", "label": false}).to_string(), "its label is false"),
        (weighted.to_string(), "a message has a weight other than 1"),
        (json!({"system": "c", "prompt": "c", "completion": "d"}).to_string(), "the chat template failed"),
        (long.clone(), "its 35 tokens pass the context of 20 tokens"),
        (json!({"prompt": "c".repeat(1 << 20), "completion": "d"}).to_string(), "its 1048577 bytes pass the context"),
    ] {
        assert_refused(
            spelled(&folder, format!("{good}\n\n{line}\n"), 20, false),
            format!("chats.jsonl, line 3: {cause}"),
        );
    }
    assert_eq!(spelled(&folder, format!("{long}\n{good}"), 20, true).unwrap(), ["<s>c</s><s>D</S>"]);
    assert_refused(spelled(&folder, long, 20, true), "every chat passes the context");
    assert_refused(spelled(&folder, "\n", 20, false), "has no chat");
}
