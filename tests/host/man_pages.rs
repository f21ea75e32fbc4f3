//! The man pages and shell completions that the programs write.

use std::fs;

use farblock_tests::{Run, Scratch, binaries, sh};

#[test]
fn every_command_and_flag_is_in_the_man_pages_and_is_completed() {
    let scratch = Scratch::new();
    let share = scratch.path("share");
    for program in ["farblockd", "farblock", "farblock-bench"] {
        Run::new(binaries().join(program)).args(["--write-manual", &share]).succeeds();
        check_manual(&share, &[program]);
    }
    let page = fs::read_to_string(format!("{share}/man/man1/farblock.1")).unwrap();
    let offered = completions(&share, &["farblock"]);
    assert!(!page.contains("udev") && !offered.contains(&"udev".into()), "{offered:?}");
}

/// Compares with `--help`, for this command and all below it.
fn check_manual(share: &str, words: &[&str]) {
    let (program, read) = (words[0], |file| fs::read_to_string(format!("{share}/{file}")).unwrap());
    let help = Run::new(binaries().join(program)).args(&words[1..]).arg("--help").succeeds().text();
    let page = read(format!("man/man1/{}.1", words.join("-"))).replace("\\-", "-");
    let zsh = read(format!("zsh/vendor-completions/_{program}"));
    let offered = completions(share, words);

    let first_words = help.lines().filter_map(|line| line.split_whitespace().next());
    let flags =
        first_words.filter(|it| it.starts_with("--")).filter_map(|it| it.split(['=', ',']).next());
    for flag in flags.chain(["--help"]) {
        assert!(page.contains(flag), "the page of {words:?} lacks {flag}");
        assert!(zsh.contains(flag), "zsh lacks {flag}");
        assert!(offered.contains(&flag.into()), "after {words:?}, {offered:?} lacks {flag}");
    }
    let fish = read(format!("fish/vendor_completions.d/{program}.fish"));
    assert!(words.iter().all(|word| fish.contains(word)), "fish lacks {words:?}");

    let listed = help.lines().skip_while(|&it| it != "Commands:").take_while(|it| !it.is_empty());
    let commands = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for command in commands.filter(|&it| !it.is_empty() && it != "help") {
        assert!(offered.contains(&command.into()), "after {words:?}, {offered:?} lacks {command}");
        check_manual(share, &[words, &[command]].concat());
    }
}

/// What Bash offers after these words.
fn completions(share: &str, words: &[&str]) -> Vec<String> {
    let (program, count, line) = (words[0], words.len(), words.join(" "));
    let script = format!(
        r#"set +eu; source {share}/bash-completion/completions/{program}
           read -r -a registered < <(complete -p {program}); COMP_WORDS=({line} '') COMP_CWORD={count}
           "${{registered[-2]}}" {program} '' {}; echo "${{COMPREPLY[@]}}""#,
        words[count - 1]
    );
    sh(script).text().split(' ').map(Into::into).collect()
}
