package main

import (
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func TestModelsAreFoundByListedNameOnly(t *testing.T) {
	f := newFixture(t)
	f.store("hub.ollama.example/library/short/1b", map[string]string{})
	f.store("hub.ollama.example/team/model/latest", map[string]string{})
	f.store("example.com/team/model/v2", map[string]string{})
	f.write("manifests/example.com/team/broken/latest",
		[]byte(`{"layers": [{"digest": "sha256:../a.gguf"}]}`))
	f.write("Loud.Q4_0.GGUF", ggufHeader())

	listed := []string{
		"short:1b",
		"team/model:latest",
		"example.com/team/model:v2",
		"Loud.Q4_0:latest",
	}
	for _, name := range listed {
		f.expect("/api/tags", "", 200, `"name":"`+name+`"`)
		f.expect("/api/show", `{"model": "`+name+`"}`, 200,
			`"general.parameter_count":15`, `"negative":-2`, `"tokens":null`)
	}

	f.expect("/api/show", `{"Name": "a.gguf"}`, 200)
	f.expect("/api/show", `{"model": "short"}`, 404)
	f.expect("/api/show", `{"model": "../`+filepath.Base(f.root)+`/a"}`, 404)
	f.expect("/api/show", `{"model": "example.com/team/broken"}`, 500, "is not a sha256 digest")

	m, err := findModel(filepath.Join(f.root, "b.gguf"), "b")
	if err != nil || m.name != "b:latest" {
		t.Errorf("a single file as the store: %v", err)
	}
}

func TestEveryTruncatedHeaderIsAnError(t *testing.T) {
	f := newFixture(t)
	for length := range len(ggufHeader()) {
		f.write("cut.gguf", ggufHeader()[:length])
		if _, err := readHeader(filepath.Join(f.root, "cut.gguf"), length%2 == 0); err == nil {
			t.Errorf("%d bytes were accepted", length)
		}
	}
}

func TestTheStoreSuppliesDefaults(t *testing.T) {
	f := newFixture(t)
	f.store("hub.ollama.example/library/m/latest", map[string]string{
		"template": "{{ range .Messages }}[{{ .Role }} {{ .Content }}]{{ end }}",
		"system":   "terse",
		"params":   `{"stop": ["]"], "top_k": 7, "temperature": 0.5, "num_predict": 9}`,
		"messages": `[{"role": "assistant", "content": "hi"}]`,
	})

	got := f.forwarded(`"model": "m", "options": {"temperature": 0, "seed": null, "num_ctx": 64.0}`)
	want := object{"stop": []any{"]"}, "top_k": 7.0, "temperature": 0.0, "seed": -1.0}
	for name, value := range want {
		if !reflect.DeepEqual(got[name], value) {
			t.Errorf("%s: got %v, want %v", name, got[name], value)
		}
	}

	const chat = `"model": "m", "messages": [{"role": "user", "content": "q"}]`
	f.expect("/api/chat", `{`+chat+`}`, 200, "[system terse][assistant hi][user q]")
	f.expect("/api/generate", `{"model": "m", "system": "long", "prompt": "q"}`, 200,
		"[system long][assistant hi][user q]")

	// OpenAI's defaults replace the model's temperature, and leave what OpenAI has no field for.
	f.expect("/v1/chat/completions", `{`+chat+`, "max_tokens": 50, "top_k": null}`, 200,
		"[system terse][assistant hi][user q]",
		`\"top_k\":7`, `\"n_predict\":50`, `\"temperature\":1,`, `\"top_p\":1,`)
	f.expect("/v1/completions", `{"model": "m", "prompt": ["q"], "stop": "end"}`, 200,
		"[system terse][assistant hi][user q]", `\"stop\":[\"end\"]`)
}

func TestEarlierThinkingIsLeftOutOfAQwen3Chat(t *testing.T) {
	f := newFixture(t)
	f.store("example.com/team/qwen/latest", map[string]string{
		"template": "{{ range .Messages }}[{{ .Content }}]{{ end }}",
		"config":   `{"model_family": "qwen3"}`,
	})
	const answer = `{"role": "assistant", "content": "<think>a</think> b"}`
	const messages = `[` + answer + `, {"role": "user", "content": "q"}, ` + answer + `]`
	f.expect("/api/chat", `{"model": "example.com/team/qwen", "_debug_render_only": true, `+
		`"messages": `+messages+`}`, 200, `[b][q][\u003cthink\u003ea`)
}

func TestWhatCannotBeHonouredIsRefused(t *testing.T) {
	f := newFixture(t)
	causes := map[string]string{
		`"format": "yaml"`:           `\"format\" must be`,
		`"images": ["AA=="]`:         `\"images\" is not supported`,
		`"logprobs": true`:           `\"logprobs\" is not supported`,
		`"suffix": "end"`:            "does not support insert",
		`"think": true`:              "does not support thinking",
		`"options": {"top_k": "a"}`:  "top_k",
		`"keep_alive": "soon"`:       "keep_alive",
		`"raw": true, "system": "s"`: "raw mode",
		`"template": "{{ if }}"`:     "missing value for if",
		`"model": ""`:                "model is required",
	}
	for fields, cause := range causes {
		f.expect("/api/generate", `{"model": "a", "prompt": "p", `+fields+`}`, 400, cause)
	}

	f.expect("/api/chat", `{"model": "a", "messages": [{"role": "user", "images": ["AA=="]}]}`, 400,
		`\"images\"`)
	f.expect("/api/chat", `{"model": "a", "tools": [{}]}`, 400, "does not support tools")
	f.expect("/api/chat", strings.Repeat(" ", maxBodyBytes+1), 413, "16 MiB")

	const picture = `"messages": [{"role": "user", "content": [{"type": "image_url"}]}]`
	f.expect("/v1/chat/completions", `{"model": "a", `+picture+`}`, 400, "image_url")
	f.expect("/v1/completions", `{"model": "a", "prompt": "p", "n": 2}`, 400, `\"n\"`)
	f.expect("/v1/completions", `{"model": "c", "prompt": "p"}`, 404, `"type":"not_found_error"`)

	f.store("example.com/team/tuned/latest", map[string]string{"adapter": "lora"})
	f.expect("/api/chat", `{"model": "example.com/team/tuned"}`, 400, "LoRA")
	f.store("example.com/team/coder/latest", map[string]string{
		"template": plainTemplate,
		"config":   `{"renderer": "in-code"}`,
	})
	f.expect("/api/chat", `{"model": "example.com/team/coder"}`, 400, "in-code")
}

func TestEveryVersionCanBeParsed(t *testing.T) {
	for stamp, want := range map[string]string{
		"0.34.4-dynres-0-gb43ee8e": "0.34.4-dynres-0-gb43ee8e",
		"b43ee8e":                  "0.24.0-0+b43ee8e",
		"1234567-dirty":            "0.24.0-0+1234567.dirty",
	} {
		if got := parsableVersion(stamp); got != want {
			t.Errorf("%s: got %s", stamp, got)
		}
	}
}

func TestEmptyValuesAndAByteOrderMarkAreAccepted(t *testing.T) {
	f := newFixture(t)
	const request = `{"model": "a", "tools": [], "think": false, "format": "", "options": null}`
	f.expect("/api/chat", "\uFEFF"+request+"\r\n", 200)
}
