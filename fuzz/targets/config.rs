//! Any text gives settings that can be served or errors that can be shown, however it was saved.

#![no_main]

use std::path::Path;

use evenkeel::config::parse;
use evenkeel::policy::Policy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let path = Path::new("fuzz.toml");
    let settings = match parse(text, path) {
        Ok(loaded) => {
            loaded.warnings.styled();
            for frontend in &loaded.config.frontends {
                Policy::new(frontend.clone(), None);
            }
            Some(loaded.config)
        }
        Err(errors) => {
            assert!(errors.has_errors() && !errors.styled().is_empty());
            None
        }
    };
    if !text.contains(['\r', '\u{feff}']) {
        let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(
            parse(&from_windows, path).ok().map(|loaded| loaded.config),
            settings
        );
    }
});
