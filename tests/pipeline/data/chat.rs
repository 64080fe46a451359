//! Conversations, and prompts with completions. `tests/tokens.py` compares them with transformers.

use girandole::models::{Cursor, DataOptions};
use serde_json::{Value, json};

use super::support::*;
use crate::programs::*;
use crate::support::*;

/// Messages from `role: content` lines.
fn messages(turns: &[&str]) -> Value {
    let message =
        |turn: &&str| turn.split_once(": ").map(|(role, content)| json!({ "role": role, "content": content }));
    turns.iter().filter_map(message).collect()
}

/// The same template, which no longer says which text is the assistant's.
fn without_blocks(template: &str) -> String {
    template.replace("endgeneration ", "endif ").replace(" generation ", " if true ")
}

/// It must not matter whether the template has its blocks.
#[track_caller]
fn assert_shown(name: &str, row: Value, expected: &str) {
    for template in [template(name), without_blocks(&template(name))] {
        let folder = Folder::with_template(&template);
        assert_eq!(folder.shown(&folder.read("a.jsonl", row.to_string()).unwrap()), [expected], "{template}");
    }
}

#[track_caller]
fn assert_refused(template: &str, row: Value, parts: &[&str]) {
    let error = Folder::with_template(template).read("a.jsonl", format!("\n{row}")).err().unwrap();
    assert_mentions(&error, &[&["a.jsonl, line 2"], parts].concat());
}

#[test]
fn only_the_assistants_turns_are_scored_though_others_have_the_same_words() {
    let row =
        json!({ "messages": messages(&["user: ok", "assistant: ok", "user: ok", "assistant:  schön ", "user: ok"]) });
    let expected =
        "<s>system: Be brief.</s>user: ok</s>assistant:« ok</s>»user: ok</s>assistant:« schön</s>»user: ok</s>";
    assert_shown("plain", row, expected);
    let greeting = json!({ "messages": messages(&["assistant: the otter", "user: ok"]) });
    assert_shown("plain", greeting, "<s>system: Be brief.</s>assistant:« the otter</s>»user: ok</s>");
}

#[test]
fn a_system_message_may_stand_beside_the_conversation() {
    let row = json!({ "system": "Be an otter.", "messages": messages(&["user: ok", "assistant: ok"]) });
    assert_shown("plain", row, "<s>system: Be an otter.</s>user: ok</s>assistant:« ok</s>»");
}

#[test]
fn calls_of_tools_are_refused_for_what_a_template_renders_and_not_for_the_words_in_it() {
    let call = json!({ "role": "assistant", "content": "ok", "tool_calls": [{ "name": "otter" }] });
    let row = json!({ "messages": [{ "role": "user", "content": "ok" }, call] });
    assert_refused(&format!("{{# No tool_calls. #}}{}", template("plain")), row.clone(), &["does not render"]);
    let folder = Folder::with_template("{% for message in messages %}{{ message | tojson }}{% endfor %}");
    let shown = folder.shown(&folder.read("a.jsonl", row.to_string()).unwrap());
    assert!(shown[0].split_once('«').unwrap().1.contains("otter"), "{shown:?}");
}

#[test]
fn an_adapter_brings_its_own_chat_template_to_training_and_exports() {
    let folder = Folder::new();
    folder.write("a.jsonl", json!({ "messages": messages(&["user: ok", "assistant: the otter"]) }).to_string());
    folder.write("a.txt", prose(200));
    let train = |flags: &str| gpt(&folder.path(""), &format!("--model model --steps 1 {flags}"));
    succeed(&mut train("--data a.txt --lora-rank 2 --export adapter"));
    fail(&mut train("--data a.jsonl --adapter adapter"), 2, &["no chat template"]);
    folder.write("adapter/chat_template.jinja", template("plain"));
    succeed(&mut train("--data a.jsonl --adapter adapter --export trained --checkpoint run"));
    let flags = "export --model model --checkpoint run --merge --to merged".split(' ');
    succeed(girandole().current_dir(folder.path("")).args(flags));
    for export in ["trained", "merged"] {
        let exported = std::fs::read_to_string(folder.path(export).join("chat_template.jinja")).unwrap();
        assert_eq!(exported, template("plain"));
    }
}

#[test]
fn turns_that_lose_their_reasoning_once_more_follow_are_documents_of_their_own() {
    let turns = [
        "user: a",
        "assistant: <think>a b</think> b",
        "user: b",
        "assistant: c",
        "user: c",
        "assistant: <think>e</think>d",
    ];
    let expected = "<s>user\na</s><s>assistant\n«<think>a b</think>b</s>» | \
                    <s>user\na</s><s>assistant\nb</s><s>user\nb</s><s>assistant\n«<think></think>c</s>» | \
                    <s>user\na</s><s>assistant\nb</s><s>user\nb</s><s>assistant\nc</s>\
                    <s>user\nc</s><s>assistant\n«<think>e</think>d</s>»";
    assert_shown("reasoning", json!({ "messages": messages(&turns) }), expected);
}

#[test]
fn tool_calls_are_scored_and_their_results_are_not() {
    let call = json!({ "function": { "name": "look", "arguments": { "days": 2.0 } } });
    let mut all = messages(&["user: a", "assistant: ", "tool: dry", "assistant: b", "user: <result>c</result>"]);
    all[1] = json!({ "role": "assistant", "content": null, "reasoning": "why", "tool_calls": [call] });
    all.as_array_mut().unwrap().extend([json!({ "role": "assistant", "content": "d" })]);
    all.as_array_mut().unwrap().extend([json!({ "role": "user", "content": [{ "type": "text", "text": "e" }] })]);
    let (start, call) = (
        "<s>tools\n{\"name\": \"look\"}</s><s>user\na</s><s>assistant\n",
        "<think>why</think>\ncall look {\"days\": 2.0}</s>",
    );
    let expected = &format!(
        "{start}«{call}»<s>tool\ndry</s><s>assistant\n«<think></think>b</s>» | {start}{call}<s>tool\ndry</s>\
         <s>assistant\nb</s><s>user\n<result>c</result></s><s>assistant\n«<think></think>d</s>»"
    );
    assert_shown("reasoning", json!({ "messages": all, "tools": [{ "name": "look" }] }), expected);
    assert_shown("reasoning", json!({ "messages": all, "tools": r#"[{"name": "look"}]"# }), expected);
}

#[test]
fn a_template_may_move_the_system_message_and_close_the_conversation() {
    let row = json!({ "messages": messages(&["system: s", "user: a", "assistant: b", "user: c", "assistant: d"]) });
    assert_shown("moving", row, "<s>[Q] s\na [A]« b</s><unk>» | <s>[Q] a [A] b</s><s>[Q] s\nc [A]« d</s><unk>»");
}

#[test]
fn a_turn_that_the_template_does_not_close_gets_the_next_opener_or_the_end_token() {
    let row = json!({ "messages": messages(&["user: a", "assistant: b", "user: c", "assistant: d"]) });
    for (opener, expected, stop) in
        [("<s>", "<s>a: «b<s>»c: «d<s>»", 1), ("Q ", "Q a: «b</s>» | Q a: bQ c: «d</s>»", 2)]
    {
        let turn = format!("{{{{ '{opener}' + m.content + ': ' if m.role == 'user' else m.content }}}}");
        let folder = Folder::with_template(&format!("{{% for m in messages %}}{turn}{{% endfor %}}"));
        let data = folder.read("a.jsonl", row.to_string()).unwrap();
        assert_eq!((folder.shown(&data), data.stop_tokens()), (vec![expected.into()], vec![stop]));
    }
}

#[test]
fn a_null_that_a_call_means_stays() {
    let call = json!({ "function": { "name": "look", "arguments": { "days": null } } });
    let row =
        json!({ "messages": [{ "role": "user", "content": "a" }, { "role": "assistant", "tool_calls": [call] }] });
    let folder = Folder::with_template(&template("reasoning"));
    assert_mentions(&folder.shown(&folder.read("a.jsonl", row.to_string()).unwrap())[0], &["{\"days\": null}"]);
}

#[test]
fn a_turn_may_be_left_unscored_and_sharegpt_is_read() {
    let expected = "<s>[Q] a [A] b</s><s>[Q] c [A]« d</s><unk>»";
    for (key, value) in [("weight", json!(0)), ("train", json!(false)), ("masked", json!(true))] {
        let mut all = messages(&["user: a", "assistant: b", "user: c", "assistant: d"]);
        (all[1][key], all[3]["weight"]) = (value, json!(1.0));
        assert_shown("moving", json!({ "messages": all }), expected);
    }
    let row = json!({ "conversations": [{ "from": "human", "value": "a" }, { "from": "gpt", "value": "b" }] });
    assert_shown("moving", row, "<s>[Q] a [A]« b</s><unk>»");
}

#[test]
fn only_the_completion_of_a_prompt_is_scored() {
    for completion in [" walks.", " walks.</s>"] {
        assert_shown("plain", json!({ "prompt": "otter", "completion": completion }), "otter« walks.</s>»");
    }
    let (prompt, completion) = (messages(&["user: a", "assistant: b", "user: c"]), messages(&["assistant: d"]));
    let mut row = json!({ "prompt": prompt, "completion": completion });
    let start = "<s>user\na</s><s>assistant\nb</s><s>user\nc</s><s>assistant\n";
    assert_shown("reasoning", row.clone(), &format!("{start}«<think></think>d</s>»"));
    row["chat_template_kwargs"] = json!({ "enable_thinking": false });
    assert_shown("reasoning", row, &format!("{start}<think></think>«d</s>»"));
}

#[test]
fn a_prompt_is_one_turn_of_the_user_and_the_start_of_the_answer() {
    let model = Folder::with_template(&template("plain")).model();
    let prompt = model.tokenizer().decode(&model.tokenizer().chat_prompt("a \"b\"\n c").unwrap()).unwrap();
    assert_eq!(prompt, "<s>system: Be brief.</s>user: a \"b\"\n c</s>assistant:");
    assert_mentions(
        &Folder::new().model().tokenizer().chat_prompt("a").unwrap_err().to_string(),
        &["no chat template"],
    );
}

#[test]
fn templates_are_chosen_as_transformers_chooses_them() {
    let folder = Folder::new();
    let shown = |tools: Value| {
        let row = json!({ "messages": messages(&["user: a"]), "tools": tools });
        folder.shown(&folder.read("a.jsonl", row.to_string()).unwrap()).remove(0)
    };
    let named = json!([{ "name": "default", "template": "otter" }, { "name": "tool_use", "template": "heron" }]);
    folder.write("model/tokenizer_config.json", json!({ "chat_template": named }).to_string());
    assert_eq!([json!(null), json!([]), json!([{}])].map(shown), ["otter", "otter", "heron"]);
    folder.write("model/chat_template.jinja", "walks");
    assert_eq!(shown(json!([{}])), "walks");
    folder.write("model/additional_chat_templates/tool_use.jinja", "sleeps");
    assert_eq!([json!(null), json!([{}])].map(shown), ["walks", "sleeps"]);
}

#[test]
fn a_template_that_writes_the_date_gets_the_same_one_after_a_resume() {
    let folder = Folder::with_template("{{ strftime_now('%d %b %Y %H:%M') }}");
    let data = folder.read("a.jsonl", json!({ "messages": messages(&["user: a"]) }).to_string()).unwrap();
    let mut cursor = Cursor::new(None);
    data.resume(&mut cursor).unwrap();
    let mut saved: Value = serde_json::from_str(&cursor.to_string()).unwrap();
    assert!(saved["date"].is_string());
    saved["date"] = "2001-02-03".into();
    let options = DataOptions::new().resuming(&saved.to_string().parse().unwrap());
    assert_eq!(folder.shown(&folder.open("a.jsonl", &options).unwrap()), ["03 Feb 2001 00:00"]);
}

#[test]
fn a_bad_conversation_is_refused_with_its_line_and_cause() {
    let one = |message: Value| json!({ "messages": [{ "role": "user", "content": "a" }, message] });
    let cases: [(Value, &[&str]); 15] = [
        (one(json!({ "role": "assistant", "tool_calls": [{ "name": "f" }] })), &["message 2", "does not render"]),
        (json!({ "prompt": "a", "completion": "b", "label": false }), &["a bad one"]),
        (one(json!({ "role": "cat", "content": "b" })), &["message 2", "`cat`", "assistant"]),
        (one(json!({ "content": "b" })), &["message 2", "no role"]),
        (one(json!({ "role": "assistant", "text": "b" })), &["no content"]),
        (one(json!({ "role": "assistant", "content": 7 })), &["content is `7`"]),
        (one(json!({ "role": "user", "content": [{ "type": "image" }] })), &["image"]),
        (one(json!({ "role": "assistant", "tool_calls": [{ "name": "f", "arguments": "{a" }] })), &["arguments is"]),
        (one(json!({ "role": "assistant", "content": "b", "weight": 0.5 })), &["weight is `0.5`"]),
        (one(json!({ "role": "user", "content": "b", "train": true })), &["train", "user"]),
        (one(json!("b")), &["an item of messages"]),
        (json!({ "messages": "a" }), &["messages is `a`"]),
        (json!({ "messages": messages(&["user: a"; 2049]) }), &["2049", "2048"]),
        (json!({ "prompt": "a", "completion": messages(&["assistant: b"]) }), &["completion", "string"]),
        (json!({ "messages": messages(&["user: a"]), "completion_mask": [1] }), &["completion_mask"]),
    ];
    cases.into_iter().for_each(|(row, parts)| assert_refused(&template("plain"), row, parts));
}

#[test]
fn a_template_that_is_missing_broken_or_endless_is_an_error_for_conversations_alone() {
    let row = json!({ "messages": messages(&["assistant: a"]) });
    assert_mentions(&Folder::new().read("a.jsonl", row.to_string()).err().unwrap(), &["no chat template", "jinja"]);
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let doubling = "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}";
    for (template, cause) in [
        (template("moving").as_str(), "must take turns"),
        ("\n{% if %}", "its line 2"),
        (endless, "more work"),
        (doubling, "more work"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}", "chat template failed"),
    ] {
        assert_refused(template, row.clone(), &[cause]);
        assert!(Folder::with_template(template).read("a.jsonl", r#"{"text": "otter"}"#).is_ok());
    }
}

#[test]
fn rows_with_nothing_to_score_and_tokens_that_are_cut_off_are_counted_in_warnings() {
    let folder = Folder::with_template("{% for message in messages %}{{ message.content }}{% endfor %}");
    let row = |turns: &[&str]| format!("{}\n", json!({ "messages": messages(turns) }));
    let long = format!("user: {}", "<s>".repeat(12));
    let rows = [row(&["user: <s>", "assistant: </s>"]), row(&["user: <s><s>"]), row(&[&long, "assistant: </s>"])];
    folder.write("a.jsonl", rows.concat());
    let printed = succeed(&mut gpt(&folder.path(""), "--model model --data a.jsonl --seq-len 8 --steps 1"));
    assert_mentions(&printed, &["2 of 3 rows have nothing to score", "1 rows were longer than 9", "lost 4 tokens"]);
}

/// A template that shows every message's content and calls, and wraps results as Hermes' and Qwen's do.
const WITH_TOOLS: &str = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}{% for m in messages %}{{ m.role }}: \
    {% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content or '' }}{% endif %}\
    {% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

#[test]
fn other_forms_of_calls_results_and_refusals_are_the_usual_ones() {
    let folder = Folder::with_template(WITH_TOOLS);
    let shown = |turns: Value| {
        let all = [&[json!({ "role": "user", "content": "ok" })], &turns.as_array().unwrap()[..]].concat();
        folder.shown(&folder.read("a.jsonl", json!({ "messages": all }).to_string()).unwrap())
    };
    let call = |id: &str, key: &str| json!({ "id": id, "name": "otter", key: { "n": id }, "type": "tool_call" });
    let calls = |key: &str| json!({ "role": "assistant", "tool_calls": [call("1", key), call("2", key)] });
    let result = |id: &str, text: &str| json!({ "role": "tool", "tool_call_id": id, "content": text });
    let no = json!({ "role": "assistant", "content": "no" });
    let usual = shown(json!([calls("parameters"), result("1", "a"), result("2", "b"), no]));
    assert_mentions(&usual[0], &[r#""arguments": {"n": "2"}"#, "<tool_response>a</tool_response>"]);
    let refusal = json!({ "role": "assistant", "content": "", "refusal": "no" });
    for other in [
        json!([calls("args"), result("2", "b"), result("1", "a"), no]),
        json!([calls("input"), result("1", "<tool_response>\na\n</tool_response>"), result("2", "b"), refusal]),
    ] {
        assert_eq!(shown(other), usual);
    }
}

#[test]
fn a_row_of_which_a_part_would_vanish_or_a_bad_answer_be_learned_is_refused() {
    let (chat, tool) = (messages(&["user: ok", "assistant: ok"]), json!([{ "name": "otter" }]));
    let after = |first: Value| json!([first, chat[0], chat[1]]);
    let answer = |last: Value| json!({ "messages": [chat[0], last] });
    let listed = after(json!({ "role": "system", "content": "<tools>otter</tools>" }));
    for (row, part) in [
        (
            answer(json!({ "role": "assistant", "tool_calls": [{ "name": "otter", "kwargs": { "n": 1 } }] })),
            "arguments",
        ),
        (answer(json!({ "role": "assistant", "content": "ok", "function_calls": "otter()" })), "function_calls"),
        (json!({ "messages": after(json!({ "role": "system", "content": "ok", "tools": tool })) }), "the tools of"),
        (json!({ "messages": listed, "tools": tool }), "--columns tools="),
        (json!({ "messages": chat, "completion": "otter" }), "completion would be lost"),
        (json!({ "conversations": chat, "chosen": { "from": "gpt", "value": "otter" } }), "chosen would be lost"),
        (json!({ "text": "ok?", "output": "otter" }), "output would be lost"),
        (json!({ "instruction": "ok", "output": "a", "response": "b" }), "response would be lost"),
        (json!({ "instruction": "ok", "output": "a", "reasoning": "b" }), "reasoning would be lost"),
        (json!({ "prompt": "a", "completion": "b", "context": "otter" }), "context would be lost"),
        (json!({ "prompt": "a", "completion": "b", "system_prompt": "otter" }), "system_prompt needs"),
        (json!({ "prompt": "a", "completion": "b", "label": 0 }), "--columns label="),
        (json!({ "messages": chat, "kto_tag": false }), "bad one"),
    ] {
        assert_refused(WITH_TOOLS, row, &[part]);
    }
    let folder = Folder::with_template(WITH_TOOLS);
    let shown = |row: Value| folder.shown(&folder.read("a.jsonl", row.to_string()).unwrap());
    let usual = shown(json!({ "messages": chat }));
    assert_eq!(shown(json!({ "messages": chat, "prompt": "ok", "chosen": chat, "output": "ok", "label": 0 })), usual);
    assert_eq!(shown(json!({ "instruction": "ok", "output": "", "response": "ok" })), usual);
}

#[test]
fn a_table_with_spaces_after_its_commas_is_the_clean_one_and_pythons_lists_are_named() {
    let folder = Folder::with_template(WITH_TOOLS);
    let read = |table: &str| folder.read("a.csv", table).map(|data| folder.shown(&data));
    assert_eq!(read("prompt, completion\nok, otter\n").unwrap(), read("prompt,completion\nok,otter\n").unwrap());
    assert_mentions(&read("prompt, completion\nok, \"otter\"\n").unwrap_err(), &["line 2", "opening quote"]);
    assert_mentions(&read("prompt,completion\n\"[{'role': 'user'}]\",ok\n").unwrap_err(), &["json.dumps"]);
    assert_mentions(&read("Otters of 2025\nprompt,completion\nok,otter\n").unwrap_err(), &["first line"]);
}
