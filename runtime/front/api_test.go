package main

import (
	"net/http"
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
		if _, err := readMetadata(filepath.Join(f.root, "cut.gguf")); err == nil {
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

	reply := f.expect("/v1/chat/completions", `{`+chat+`, "max_tokens": 50, "top_k": null}`, 200,
		`"top_k":7`, `"messages":[{"content":"terse","role":"system"},{"content":"hi"`)
	if strings.Contains(reply, "n_predict") {
		t.Errorf("the model's limit would override the request's: %s", reply)
	}
}

func TestWhatCannotBeHonouredIsRefused(t *testing.T) {
	f := newFixture(t)
	causes := map[string]string{
		`"format": "json"`:           `\"format\" is not supported`,
		`"format": {}`:               `\"format\" is not supported`,
		`"images": ["AA=="]`:         `\"images\" is not supported`,
		`"suffix": "end"`:            `\"suffix\" is not supported`,
		`"think": true`:              `\"think\" is not supported`,
		`"options": {"mirostat": 2}`: `\"mirostat\" is not supported`,
		`"options": {"top_k": "a"}`:  "top_k",
		`"options": {"num_ctx": -1}`: "cannot be negative",
		`"keep_alive": "soon"`:       "keep_alive",
		`"raw": true, "system": "s"`: "raw mode",
		`"template": "{{ .Nope }}"`:  "Nope",
		`"template": "{{ if }}"`:     "missing value for if",
		`"model": ""`:                "model is required",
	}
	for fields, cause := range causes {
		f.expect("/api/generate", `{"model": "a", "prompt": "p", `+fields+`}`, 400, cause)
	}

	f.expect("/api/chat", `{"model": "a", "messages": [{"role": "user", "images": ["AA=="]}]}`, 400,
		`\"images\"`)
	f.expect("/api/chat", `{"model": "a", "messages": [{"role": "tool"}]}`, 400, `role \"tool\"`)
	f.expect("/api/chat", `{"model": "a", "tools": [{}]}`, 400, `\"tools\"`)
	f.expect("/api/chat", strings.Repeat(" ", maxBodyBytes+1), 413, "16 MiB")
	f.expect("/v1/chat/completions", `{"model": "c"}`, 404, `{"error":{"code":404`)
	f.store("example.com/team/tuned/latest", map[string]string{"adapter": "lora"})
	f.expect("/api/chat", `{"model": "example.com/team/tuned"}`, 400, "LoRA")
}

func TestEmptyValuesAndAByteOrderMarkAreAccepted(t *testing.T) {
	f := newFixture(t)
	const request = `{"model": "a", "tools": [], "think": false, "format": "", "options": null}`
	f.expect("/api/chat", "\uFEFF"+request+"\r\n", 200)
}

func TestWebPagesAreKeptOut(t *testing.T) {
	f := newFixture(t)
	cases := []struct {
		host, origin string
		status       int
	}{
		{host: "localhost:11434", status: 200},
		{host: "[::1]:1", status: 200},
		{host: "page.example", status: 403},
		{host: "localhost", origin: "http://page.example", status: 403},
	}
	for _, c := range cases {
		body := strings.NewReader(`{"model": "a"}`)
		request, _ := http.NewRequest(http.MethodPost, f.url+"/api/show", body)
		request.Host = c.host
		request.Header.Set("Origin", c.origin)
		response, err := http.DefaultClient.Do(request)
		if err != nil || response.StatusCode != c.status {
			t.Errorf("%+v: got %v, %v", c, response, err)
		}
	}
}
