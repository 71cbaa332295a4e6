//! `include`.

use super::{file, load_files};
use crate::config::{Config, Inputs, load_noting};

const POOL: &str = "[pools.shop]\nbackends = ['10.0.0.2:9000']\n";

fn with_teams(teams: &[(&str, &str)]) -> Result<Config, Vec<String>> {
    let own = "routes = [{ name = 'own', path = '/own', pool = 'app' }]";
    let main = format!("include = ['./teams/*.toml', '*.toml']\n{}", file(own, ""));
    load_files(&[&[("main.toml", &*main), ("teams/README", "")], teams].concat())
}

fn route(frontend: &str, name: &str) -> String {
    format!("[[frontends.{frontend}.routes]]\nname = '{name}'\npath = '/{name}'\npool = 'app'\n")
}

#[test]
fn files_add_in_name_order_after_a_frontends_own_routes() {
    let api = format!("[frontends.api]\nlisten = ':81'\n{}", route("api", "own"));
    let config = with_teams(&[
        ("teams/b.toml", &(api + &route("web", "b"))),
        ("teams/a.toml", &(route("web", "a") + &route("api", "a"))),
        ("teams/.draft.toml", "not TOML"),
        ("teams/folder.toml/c.toml", "not TOML"),
        ("teams/empty.toml", ""),
        (
            "a.toml",
            &format!("\u{feff}{}", route("web", "last").replace('\n', "\r\n")),
        ),
    ]);
    let config = config.unwrap();
    let names = |at: usize| Vec::from_iter(config.frontends[at].route_names());
    assert_eq!(names(0), ["own", "a", "b", "last", "default"]);
    assert_eq!(names(1), ["own", "a", "default"]);
}

#[test]
fn paths_start_from_the_file_that_has_them() {
    let team =
        format!("{POOL}tls.ca = 'ca.pem'\nsticky = {{ cookie = 'c', secret = '${{file:key}}' }}");
    let config = with_teams(&[("teams/a.toml", &team), ("teams/key", "k")]).unwrap();
    let ca = config.pools[1].tls.clone().unwrap().ca.unwrap();
    assert!(ca.path.ends_with("teams/ca.pem"), "{ca:?}");
}

#[test]
fn an_error_names_its_file_and_line_and_the_other_file() {
    let cases = [
        (
            "\n\n[pools.b]\nbackends = []",
            "teams/b.toml:4: the pool has no backends",
        ),
        ("\n[pools.b", "teams/b.toml:2: unclosed table"),
        (
            "[frontends.b]\nlisten = :81\npool = 'app'",
            "teams/b.toml:2: string values must be quoted",
        ),
        (
            POOL,
            "teams/b.toml:2: `backends` of pool `shop` is given twice (see teams/a.toml:2)",
        ),
        (
            "[pools.app]\nchoices = 3",
            "teams/b.toml:1: pool `app` is given twice (see main.toml:6)",
        ),
        (
            "[frontends.web]\nmax_body = 1",
            "teams/b.toml:1: frontend `web` is given twice (see main.toml:2)",
        ),
        (
            "[frontends.b]\nlisten = ':8080'\npool = 'app'",
            "teams/b.toml:2: address `:8080` is used twice (see main.toml:3)",
        ),
        (
            &route("web", "own"),
            "teams/b.toml:2: two routes are named `own` (see main.toml:5)",
        ),
        (
            &route("wbe", "b"),
            "teams/b.toml:1: frontend `wbe` is not defined; did you mean `web`?",
        ),
        (
            "include = 'c.toml'",
            "teams/b.toml:1: `include` is given twice (see main.toml:1)",
        ),
        (
            "workers = 1",
            "teams/b.toml:1: an included file cannot have `workers`",
        ),
        ("pools = 1", "teams/b.toml:1: `pools` takes named tables"),
    ];
    for (text, expected) in cases {
        let mut found = with_teams(&[("teams/a.toml", POOL), ("teams/b.toml", text)]).unwrap_err();
        found.retain(|it| !it.contains("uses pool") && !it.contains("can never match"));
        assert!(
            matches!(&found[..], [only] if only.starts_with(expected)),
            "{found:?}"
        );
    }
}

#[test]
fn a_missing_file_or_folder_is_the_only_error() {
    for (include, expected) in [
        ("'shop.toml'", "cannot read shop.toml"),
        ("'tems/*.toml'", "cannot read tems"),
        ("'[a'", "the pattern is not valid"),
        ("1", "`include` takes a string"),
    ] {
        let main = format!("include = {include}\n[frontends.web]\nlisten = ':80'\npool = 'shop'");
        let found = load_files(&[("main.toml", &main)]).unwrap_err();
        let expected = format!("main.toml:1: {expected}");
        assert!(
            matches!(&found[..], [only] if only.starts_with(&expected)),
            "{found:?}"
        );
    }
}

#[test]
fn wildcards_skip_dot_names_unless_spelt_out_and_follow_no_loop() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    for (path, name) in [
        ("r.toml", "top"),
        ("b/c/r.toml", "deep"),
        (".git/r.toml", "git"),
        ("b/.r.toml", "dot"),
    ] {
        let path = at("teams").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, route("web", name)).unwrap();
    }
    for link in ["teams/b/up", "teams/b/again"] {
        std::os::unix::fs::symlink("..", at(link)).unwrap();
    }
    for (pattern, expected) in [
        ("teams/**/r.toml", &["deep", "top", "default"][..]),
        ("teams/**", &["deep", "top", "default"]),
        ("teams/*/.r.toml", &["dot", "default"]),
    ] {
        let main = format!("include = '{pattern}'\n{}", file("", ""));
        let config = crate::config::parse(&main, &at("main.toml"))
            .unwrap()
            .config;
        assert_eq!(Vec::from_iter(config.frontends[0].route_names()), expected);
    }
}

#[test]
fn inputs_are_unchanged_only_while_every_text_and_match_is() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let main = format!("include = '*.toml'\n{}", file("", ""));
    let team = format!("{POOL}sticky = {{ cookie = 'c', secret = '${{file:key}}' }}");
    let files = [("main.toml", &*main), ("team.toml", &team), ("key", "k")];
    files.iter().for_each(|(name, text)| write(name, text));
    let mut inputs = Inputs::default();
    load_noting(&folder.path().join("main.toml"), &mut inputs, None).unwrap();

    for (name, text) in files {
        write(name, &format!("{text}#"));
        assert!(inputs.if_unchanged().is_none(), "{name}");
        write(name, text);
        inputs = inputs.if_unchanged().unwrap();
        assert_eq!(inputs, inputs.current());
    }
    write("new.toml", "");
    assert!(inputs.if_unchanged().is_none());
}
